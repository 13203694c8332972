# All of MNIST, which Keras downloads on first use, under Optuna.
data:
  source: mnist
objective:
  beta: 2
  average: macro
search:
  engine: optuna
  algorithm: tpe
  seconds: 120
