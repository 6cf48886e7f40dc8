# EfficientNet-B0 on ImageNet with Model Garden's published hyperparameters. Not reproduced here.
# `--data_dir` names the TFRecords (train-00000-of-01024, validation-...), or train/ and val/.
runtime:
  distribution_strategy: auto
train_dataset:
  image_size: 224
  resize: center_crop
  num_classes: 1000
  batch_size: 32
  use_per_replica_batch_size: true
  augmenter: {name: autoaugment, resized_crop: 0.05, flip: true}
model:
  name: efficientnet
  model_params: {model_name: efficientnet-b0, bn_momentum: 0.99, l2: 5e-6}
  loss: {label_smoothing: 0.1}
  optimizer: {name: rmsprop, rho: 0.9, momentum: 0.9, epsilon: 0.001}
  learning_rate:
    name: exponential
    initial_lr: 0.008
    scale_by_batch_size: 0.0078125  # 1/128
    warmup_epochs: 5
    decay_epochs: 2.4
    decay_rate: 0.97
    staircase: true
train:
  epochs: 500
  metrics: [accuracy, top_5]
