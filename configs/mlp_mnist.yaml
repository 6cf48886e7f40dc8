# A plain MLP on IDX files: Fashion-MNIST here, or MNIST with --data_dir.
train_dataset:
  builder: idx
  data_dir: /usr/share/datasets/fashion-mnist
  batch_size: 64
  augmenter: none
model:
  name: mlp
  optimizer: {name: adamw, weight_decay: 1e-4}
  learning_rate: {name: exponential, initial_lr: 1e-3, decay_rate: 0.8, decay_epochs: 1, staircase: true}
train:
  epochs: 10
  dynamics: true
