# Flag any number of three faults in each row of a synthetic table of sensor readings.
data:
  source: data/machines.csv
  target: [overheating, worn_bearing, leak]
objective:
  beta: 2
search:
  seconds: 30
output: ../results/multilabel
