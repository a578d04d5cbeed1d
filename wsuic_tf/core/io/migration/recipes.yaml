# The named recipes as the jobs of version 1 used them; those jobs do not record them.
cprc:
  method: cprc
  grow_vocabulary: false
  use_self_critical: false
  captioner: {architecture: aoanet, emb_dim: 128, mem_dim: 128, refiner_layers: 1, heads: 4, keep_prob: 0.7, feature_keep_prob: 0.4}
  decoding: {length_normalization_factor: 0.7}
  prediction: {prediction_weight: 0.02, classifier_width: 128, classes: words, word_classes: 200}
  consistency: {undescribed_batch_size: 24}
  warmup: {batch_size: 24, captions_per_image: 2, max_steps: 400, lr: 0.006, warmup_steps: 30, weight_decay: 0.5, average_decay: 0.99, label_smoothing: 0.1, save_checkpoint_steps: 400}
  cross_entropy: {batch_size: 16, captions_per_image: 2, max_steps: 200, lr: 0.0006, warmup_steps: 10, weight_decay: 0.5, label_smoothing: 0.1, save_checkpoint_steps: 100}
  self_critical: {batch_size: 16, samples: 4, sample_temperature: 0.4, max_steps: 100, lr: 0.0002, warmup_steps: 20, save_checkpoint_steps: 100}
cprc_demo:
  inherits: cprc
  encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
  captioner: {emb_dim: 64, mem_dim: 64, keep_prob: 0.9, feature_keep_prob: 0.7}
  validation: {use_captions: false, max_images: 100}
  prediction: {classifier_width: 64, classes: labels, prediction_weight: 1}
  consistency: {undescribed_batch_size: 16}
  warmup: {max_steps: 500, lr: 0.008, weight_decay: 0.1, save_checkpoint_steps: 500}
  cross_entropy: {max_steps: 150, lr: 0.002, save_checkpoint_steps: 150}
  use_self_critical: true
  self_critical: {max_steps: 50}
cprc_paper:
  method: cprc
  grow_vocabulary: false
  described_share: 0.01
  use_warmup: false
  encoder: {grid_size: 6}
  captioner: {architecture: aoanet, emb_dim: 1024, mem_dim: 1024, refiner_layers: 6, heads: 8, keep_prob: 0.5}
  decoding: {beam_size: 2}
  validation: {max_images: 5000}
  prediction: {classifier_width: 1024}
  consistency: {lambda1: 0.01, lambda2: 10, tau: 0.1, views: 3, augmentation: pixels, undescribed_batch_size: 16}
  batch_size: 16
  clip_norm: null
  clip_value: 0.1
  save_checkpoint_steps: 1000
  cross_entropy: {max_steps: 40000, lr: 0.0001, schedule: staircase, decay_steps: 3000, label_smoothing: 0.2, scheduled_sampling: 0.35}
  self_critical: {max_steps: 15000, lr: 2.0e-05, schedule: constant, baseline: greedy}
cprc_siglip:
  inherits: supervised
  encoder: {name: google/siglip-base-patch16-224}
  use_matching: true
  use_warmup: true
  pool_size: 12000
  captioner: {keep_prob: 0.75, feature_keep_prob: 0.6}
  matching: {sentences_per_image: 32, weight_temperature: 0.015}
  warmup: {max_steps: 400, save_checkpoint_steps: 400}
  cross_entropy: {max_steps: 1000, save_checkpoint_steps: 500}
supervised:
  inherits: cprc
  use_warmup: false
  use_self_critical: true
  prediction: {prediction_weight: 0}
  consistency: {lambda1: 0, lambda2: 0}
  captioner: {architecture: lstm, emb_dim: 256, mem_dim: 256, keep_prob: 0.8, feature_keep_prob: 0.7}
  cross_entropy: {batch_size: 64, max_steps: 1300, lr: 0.006, warmup_steps: 30, weight_decay: 0.3, save_checkpoint_steps: 650}
  self_critical: {batch_size: 32, max_steps: 1000, lr: 0.001, save_checkpoint_steps: 500}
wsuic:
  method: wsuic
  captioner: {emb_dim: 256, mem_dim: 256, keep_prob: 0.7, feature_keep_prob: 0.7}
  decoding: {length_normalization_factor: 0.7}
  obj2sen: {batch_size: 96, max_steps: 1000, lr: 0.006, warmup_steps: 30, weight_decay: 0.1, keyword_keep_prob: 0.7, save_checkpoint_steps: 500}
  pseudo_pairs: {drawn_captions: 20, mention_rate: 1, word_temperature: 0.8}
  im_caption: {batch_size: 64, captions_per_image: 1, max_steps: 500, lr: 2.0e-05, warmup_steps: 20, save_checkpoint_steps: 500}
  sentence_ae: {batch_size: 64, max_steps: 300, lr: 0.004, warmup_steps: 30, save_checkpoint_steps: 500}
  sentence_gan: {batch_size: 32, samples: 2, max_steps: 100, gen_lr: 0.0002, dis_lr: 0.001}
  im_caption_full: {batch_size: 32, samples: 4, sample_temperature: 0.4, max_steps: 300, warmup_steps: 20, beta_1: 0.9, w_cider: 10, w_obj: 1, uno_penalty: 0.3, w_adv: 0.05, w_mse: 20, w_sentence: 0.1, gen_lr: 0.0002, dis_lr: 0.0003, save_checkpoint_steps: 150}
  self_training: {batch_size: 128, captions_per_image: 1, max_steps: 50, lr: 5.0e-05, warmup_steps: 10}
wsuic_demo:
  inherits: wsuic
  encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
  captioner: {emb_dim: 64, mem_dim: 64, keep_prob: 0.9}
  validation: {use_captions: false, max_images: 200}
  classifier:
    encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
    batch_size: 64
    prior_std: 10
    last_stride: 1
  irnet: {max_steps: 200, max_images: 300, crop_size: 96, paste_share: 0.5}
  instances: {background: 0.5, affinity_power: 20, basin_radius: 0.8}
  relations:
    encoder: {name: timm/resnet18.a1_in1k, image_size: 128}
    batch_size: 32
    max_steps: 300
    graph_width: 32
  obj2sen: {batch_size: 64, max_steps: 500, lr: 0.01, keyword_keep_prob: 1}
  pseudo_pairs: {drawn_captions: 4}
  im_caption: {max_steps: 400, lr: 0.005}
  sentence_ae: {batch_size: 32, max_steps: 200, lr: 0.01}
  sentence_gan: {batch_size: 16, max_steps: 60}
  im_caption_full: {batch_size: 16, max_steps: 500, save_checkpoint_steps: 250, sample_temperature: 0.8, gen_lr: 0.003, w_obj: 4, uno_penalty: 1, relation_reward: 1, w_cider: 3, w_adv: 0.3}
  self_training: {batch_size: 64, lr: 0.0005}
wsuic_dino:
  inherits: wsuic_siglip
  encoder: {name: facebook/dinov2-small}
  classifier:
    encoder: {name: facebook/dinov2-small}
  relations:
    network: pooled
    encoder: {name: facebook/dinov2-small}
  matching: {by: concepts, temperature: 1.0, weight_temperature: 1.0, sentences_per_image: 96}
  im_caption_full: {max_steps: 900, save_checkpoint_steps: 300, w_obj: 0, sample_temperature: 0.4, average_decay: 0}
wsuic_paper:
  method: wsuic
  captioner: {emb_dim: 512, mem_dim: 512, keep_prob: 0.8, image_input: first_step, tie_embedding: true}
  validation: {max_images: 5000}
  schedule: constant
  save_checkpoint_steps: 2000
  save_summary_steps: 100
  concepts: {trust_labels: false}
  classifier:
    encoder: {name: timm/resnet50.tv_in1k}
    trainable_stages: 2
    last_stride: 1
    standardise: false
    crop_size: 512
    longest_side: 640
    cam_scales: [1.0, 0.5, 1.5, 2.0]
    cam_mirror: true
    threshold: 0.881
    batch_size: 16
    max_steps: 34000
    optimizer: sgd
    schedule: polynomial
    lr: 1.0
    backbone_lr: 0.1
    weight_decay: 0.0001
    clip_norm: null
  irnet:
    max_images: null
    conf_fg_thres: 0.3
    conf_bg_thres: 0.05
    refine_distance: 50
    refine_colour: 5
    crop_size: 512
    rescale: [0.5, 1.5]
    pair_radius: 10
    displacement_softness: 0
    boundary_width: 32
    displacement_width: 256
    batch_size: 32
    max_steps: 10000
    warmup_steps: 0
    optimizer: sgd
    schedule: polynomial
    lr: 0.1
    displacement_lr: 1.0
    weight_decay: 0.0001
    clip_norm: null
  instances: {basin_radius: 2.5, max_seeds: 64, walk_steps: 256, max_instances: 10, node_size: 7, node_channels: 64}
  relations: {graph_width: 256, graph_keep_prob: 1.0, scene_node: false, pooled_share: 0, threshold: 0.7, batch_size: 256, max_steps: 15000, lr: 0.001, weight_decay: 1.0e-05}
  obj2sen: {batch_size: 512, max_steps: 35000, lr: 0.001}
  im_caption: {batch_size: 512, captions_per_image: 1, max_steps: 18000, lr: 0.001}
  sentence_ae: {batch_size: 512, max_steps: 65000, lr: 0.001}
  sentence_gan: {batch_size: 512, max_steps: 30000, samples: 1, baseline: greedy}
  im_caption_full: {batch_size: 512, max_steps: 50000, samples: 1, baseline: greedy, gen_lr: 1.0e-05, dis_lr: 1.0e-05}
  self_training: {batch_size: 512, captions_per_image: 1, max_steps: 10000, lr: 0.0001}
wsuic_siglip:
  inherits: wsuic
  encoder: {name: google/siglip-base-patch16-224}
  pairs_from: matching
  use_self_training: false
  matching: {sentences_per_image: 32, weight_temperature: 0.015}
  captioner: {keep_prob: 0.8, feature_keep_prob: 0.8}
  im_caption: {batch_size: 64, captions_per_image: 2, max_steps: 1000, lr: 0.006, weight_decay: 0.3, label_smoothing: 0.1, save_checkpoint_steps: 500}
  im_caption_full: {w_adv: 0, w_mse: 0, w_sentence: 0, w_obj: 0.5, uno_penalty: 0.1, w_cider: 5, batch_size: 32, sample_temperature: 0.5, max_steps: 2000, gen_lr: 0.001, average_decay: 0.99, save_checkpoint_steps: 1000}
