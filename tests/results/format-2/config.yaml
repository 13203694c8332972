data:
  source: null
  validation: null
  test: null
  folds: null
  groups: null
  path_column: null
  label_column: null
  split_column: null
  size: [6, 6]
  channels: null
  input_max: 1
objective: {beta: 2.0, average: macro, pos_label: null, labels: null, decision_rule: true}
model: cnn
search: {engine: optuna, algorithm: tpe, pruner: successive_halving, seconds: null,
  trials: 2, epochs: 30.0, workers: 1, seed: 0, device: auto, precision: auto, ensemble: true,
  max_parameters: null, timeout: null, cluster: null, tensorboard: false}
space:
  depth:
    values: [1]
    default: 1
  filters:
    values: [4]
    default: 4
  kernel_size:
    values: [3, 5]
    default: 3
  stride:
    values: [1]
    default: 1
  normalization:
    values: [batch, none]
    default: batch
  pooling:
    values: [flatten]
    default: flatten
  dense_units:
    values: [0]
    default: 0
  dropout: {min: 0.0, max: 0.5, default: 0.0}
  optimizer:
    values: [muon, adamw]
    default: muon
  learning_rate: {min: 0.002, max: 0.03, log: true, default: 0.01}
  batch_size:
    values: [8, 16, 32]
    default: 16
  weight_decay: {min: 0.01, max: 1.0, log: true, default: 0.25}
  smoothing: {min: 0.0, max: 0.2, default: 0.1}
  shift:
    values: [0]
    default: 0
  rotation:
    values: [0, 10, 30]
    default: 0
  zoom:
    values: [0, 0.1, 0.2]
    default: 0.1
  contrast:
    values: [0, 0.2, 0.4]
    default: 0.2
  erase:
    values: [0, 0.3, 0.45]
    default: 0
  flip:
    values: [none, horizontal, both]
    default: horizontal
  balance:
    values: [none]
    default: none
  balance_power:
    min: 0.2
    max: 1.0
    when:
      balance: [logit, weights, resample]
    default: 0.5
