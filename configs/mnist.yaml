# MNIST from tensorflow-datasets, which downloads it. Not measured here.
train_dataset:
  builder: tfds
  name: mnist
  download: true
  batch_size: 128
  validation_fraction: 0.05
model:
  name: convnet
  loss: {label_smoothing: 0.1}
  learning_rate: {name: cosine, initial_lr: 4e-3, warmup_epochs: 1}
train:
  epochs: 10
