# What `make run` runs: 5,000 real MNIST digits, with no download.
data:
  source: mnist-5k
objective:
  beta: 2
search:
  seconds: 45
output: ../results/sample
