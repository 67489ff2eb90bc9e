dataset_name: weighted
feature_data:
- domain: node
  format: numpy
  name: feat
  path: features.npy
- domain: edge
  format: numpy
  name: weight
  path: weight.npy
graph:
  edges:
  - format: numpy
    path: edges.npy
  nodes:
  - num: 8
tasks:
- name: values
  test_set:
  - data:
    - format: numpy
      name: seeds
      path: seeds.npy
    - format: numpy
      name: labels
      path: labels.npy
