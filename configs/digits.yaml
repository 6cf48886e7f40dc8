# 1,797 handwritten digits of 8x8 pixels, which come with scikit-learn. Nothing is downloaded.
train_dataset:
  builder: digits
  image_size: 16
  batch_size: 32
  validation_fraction: 0.2
  augmenter: {name: basic, crop: 0.85, shift: 0.07, rotate: 10}
model:
  name: convnet
  loss: {label_smoothing: 0.1}
  optimizer: {name: adamw}
  learning_rate: {name: cosine, initial_lr: 3e-3, warmup_epochs: 1}
train:
  epochs: 15
