# The fashion_mnist recipe, with manifold mixup in place of label smoothing.
base: fashion_mnist
model:
  loss: {label_smoothing: 0}
train:
  epochs: 4
  manifold_mixup: {layers: auto}
