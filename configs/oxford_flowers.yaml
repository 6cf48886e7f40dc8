# Oxford Flowers 102 from tensorflow-datasets, which downloads it. Not measured here. It has ten
# training photos a class, so a model that starts from random weights will be weak.
train_dataset:
  builder: tfds
  name: oxford_flowers102
  download: true
  image_size: 128
  resize: center_crop
  augmenter: {name: trivialaugment, resized_crop: 0.3, flip: true, mixup: 0.2}
model:
  name: resnet18
  loss: {label_smoothing: 0.1}
  learning_rate: {name: cosine, initial_lr: 2e-3, warmup_epochs: 5}
train:
  epochs: 200
evaluation:
  epochs_between_evals: 10
