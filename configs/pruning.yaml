# The fashion_mnist recipe, pruned to 80% along the cubic ramp of Zhu and Gupta (2017).
base: fashion_mnist
train:
  epochs: 4
  pruning:
    rate: {name: cubic, final: 0.8, start_epoch: 0.5, end_epoch: 2.5}
    scope: global
    every_steps: 50
