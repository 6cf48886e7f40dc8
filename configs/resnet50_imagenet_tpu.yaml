# resnet50_imagenet_gpu, for a TPU. Not reproduced here.
base: resnet50_imagenet_gpu
runtime:
  distribution_strategy: tpu
train_dataset:
  batch_size: 128
