graph:
  nodes: [{num: 24}]
  edges: [{format: numpy, path: edges.npy}]
feature_data: [{domain: node, name: feat, format: numpy, path: features.npy}]
