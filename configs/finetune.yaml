# From a folder of a few hundred or thousand photos: classifier train --config finetune --data_dir DIR
# It never flips or recolours, since either can change a label.
train_dataset:
  image_size: 160
  resize: whole
  augmenter: {name: basic, crop: 0.6, shift: 0.05, rotate: 15}
model:
  pretrained: timm/resnet18.a1_in1k
  finetune: {layer_decay: 0.85}
  loss: {label_smoothing: 0.1}
  optimizer: {name: adamw, weight_decay: 0.05}
  learning_rate: {name: cosine, initial_lr: 2e-3, warmup_epochs: 0.5}
