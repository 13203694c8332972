# All of MNIST under keras-tuner, with part of the CNN's space overridden.
data:
  source: mnist
objective:
  beta: 2
  average: weighted
search:
  engine: keras-tuner
  algorithm: hyperband
  seconds: 120
space:
  batch_size: 128
  filters: [16, 24, 32]
  learning_rate: {min: 1e-3, max: 2e-2, log: true}
  optimizer: [muon, adamw, sgd]
  momentum: {min: 0.8, max: 0.95, when: {optimizer: sgd}}
