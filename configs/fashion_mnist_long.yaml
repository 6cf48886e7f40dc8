# Fashion-MNIST for accuracy: a wider net for longer, with augmentation, and flips averaged.
base: fashion_mnist_fast
train_dataset:
  augmenter: {name: basic, crop: 1, rotate: 0, shift: 0.04, flip: true}
model:
  model_params: {filters: [32, 64, 96, 96, 128, 128]}
  average_flips: true
  optimizer: {weight_decay: 0.05}
  learning_rate: {initial_lr: 0.01}
train:
  epochs: 36
