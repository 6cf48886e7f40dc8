# EfficientNet-B0 on ImageNet with Model Garden's published optimizer and schedule. Not reproduced
# here. `--data_dir` names a folder with train/ and val/. Garden crops from the full-size photo and
# adds AutoAugment; this recipe does neither, so expect a lower accuracy than Garden's.
runtime:
  distribution_strategy: auto
train_dataset:
  builder: folder
  image_size: 224
  num_classes: 1000
  batch_size: 32
  use_per_replica_batch_size: true
  augmenter: {name: basic, crop: 0.08, shift: 0, rotate: 0, flip: true}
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
