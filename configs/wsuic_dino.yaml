# The best recipe that uses no image-text pair, even in pretraining: DINOv2 recognises the
# concepts, and corpus sentences are matched to the images by those concepts.
inherits: wsuic
pairs_from: matching
# One encoder configuration, so that each image is encoded once. 16 keeps every patch.
encoder: {name: facebook/dinov2-small, grid_size: 16}
classifier:
  encoder: {name: facebook/dinov2-small, grid_size: 16}
  multiple_instance: true
  cam_size: 392
  batch_size: 96
  lr: 0.1
  prior_std: 6
irnet: {max_images: 64, drift_images: 8, batch_size: 4, lr: 0.02, displacement_lr: 0.02, crop_size: 168, rescale: [0.7, 1.0]}
relations: {network: pooled, encoder: {name: facebook/dinov2-small, grid_size: 16}}
# DINOv2 has no ImageNet head of its own.
imagenet_concepts: {name: timm/resnet50.a1_in1k}
im_caption: {max_steps: 1200}
im_caption_full: {w_adv: 0, w_mse: 0, w_sentence: 0, max_steps: 300, save_checkpoint_steps: 150}
self_training: {max_steps: 500, save_checkpoint_steps: 500}
