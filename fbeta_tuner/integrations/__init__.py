"""F-beta scoring inside an existing keras-tuner or Optuna script."""
