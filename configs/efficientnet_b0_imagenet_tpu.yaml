# efficientnet_b0_imagenet_gpu, for a TPU. Not reproduced here.
base: efficientnet_b0_imagenet_gpu
runtime:
  distribution_strategy: tpu
train_dataset:
  batch_size: 128
