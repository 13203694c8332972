# Find the subscribers who will leave, in a synthetic table with mixed columns and missing values.
data:
  source: data/customers.csv
  target: churned
objective:
  beta: 2
  average: binary
  pos_label: "yes"
search:
  seconds: 30
output: ../results/table
