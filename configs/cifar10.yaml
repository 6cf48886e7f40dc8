# CIFAR-10 from tensorflow-datasets, which downloads it. For a GPU. Not measured here.
train_dataset:
  builder: tfds
  name: cifar10
  download: true
  batch_size: 128
  validation_fraction: 0.05
  augmenter: {name: trivialaugment, shift: 0.125, flip: true, erase: 0.25}
model:
  name: resnet18
  loss: {label_smoothing: 0.1}
  optimizer: {name: momentum, nesterov: true, weight_decay: 5e-4}
  learning_rate: {name: cosine, initial_lr: 0.1, warmup_epochs: 5}
train:
  epochs: 100
