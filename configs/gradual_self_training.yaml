# The rotating-image protocol of Kumar, Ma and Liang (2020), on Fashion-MNIST or, with --data_dir, MNIST.
train_dataset:
  builder: idx
  data_dir: /usr/share/datasets/fashion-mnist
  environments:
    source: {examples: [0, 5000], rotate: [0, 5]}
  batch_size: 32
  mean: 0
  std: 1
  augmenter: none
unlabelled_dataset:
  split: train
  environments:
    stage: {examples: [6000, 48000], rotate: [5, 60], parts: 21}
validation_dataset:
  split: train
  batch_size: 500
  environments:
    source: {examples: [5000, 6000], rotate: [0, 5]}
    target: {examples: [48000, 50000], rotate: [55, 60]}
test_dataset:
  split: test
  batch_size: 500
  environments:
    target: {rotate: [55, 60]}
model:
  name: strided_convnet
  optimizer: adam
  learning_rate: {name: constant, initial_lr: 1e-3}
train:
  epochs: 10
  self_training: {epochs_per_stage: 10}
evaluation:
  epochs_between_evals: 1000  # so only at the end of each stage
export:
  checkpoint: latest  # the best would be chosen with the target's labels
