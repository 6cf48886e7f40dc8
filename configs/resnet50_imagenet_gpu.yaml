# ResNet-50 on ImageNet with Model Garden's published hyperparameters. Not reproduced here.
# `--data_dir` names the TFRecords (train-00000-of-01024, validation-...), or train/ and val/.
runtime:
  distribution_strategy: auto
train_dataset:
  image_size: 224
  resize: center_crop
  num_classes: 1000
  batch_size: 256
  use_per_replica_batch_size: true
  augmenter: {name: basic, resized_crop: 0.05, crop: 1, shift: 0, rotate: 0, flip: true}
model:
  name: resnet50
  model_params: {padding: same}
  loss: {label_smoothing: 0.1}
  optimizer: {name: momentum, momentum: 0.9, weight_decay: 2e-4}  # the gradient of its L2 of 1e-4
  learning_rate:
    name: stepped
    initial_lr: 0.1
    scale_by_batch_size: 0.00390625  # 1/256
    warmup_epochs: 5
    boundaries: [30, 60, 80]
    multipliers: [1, 0.1, 0.01, 0.001]
train:
  epochs: 90
  metrics: [accuracy, top_5]
