# Fashion-MNIST from its four IDX files. The path is that of Debian's `dataset-fashion-mnist`
# package; `--data_dir` names another.
train_dataset:
  builder: idx
  data_dir: /usr/share/datasets/fashion-mnist
  batch_size: 128
  validation_fraction: 0.05
  augmenter: none
model:
  name: convnet
  loss: {label_smoothing: 0.1}
  optimizer: {name: adamw, weight_decay: 0.05}
  learning_rate: {name: cosine, initial_lr: 4e-3, warmup_epochs: 1}
train:
  epochs: 6
