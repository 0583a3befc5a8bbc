# Each task's flags with their defaults at 4671972, and what its demo and presets change.
denoising:
  flags:
    data: null
    val_data: null
    train_split: null
    val_split: null
    skip_bad: false
    out: null
    weights: null
    input: null
    format: mindir
    preset: quick
    epochs: null
    accumulate: 1
    optimizer.name: adam
    optimizer.momentum: 0.9
    optimizer.beta1: 0.9
    optimizer.beta2: 0.999
    optimizer.eps: 1.0e-08
    optimizer.weight_decay: 0.0
    optimizer.decay_all: false
    optimizer.frozen: []
    optimizer.rates: {}
    optimizer.thaw: {}
    clip_norm: null
    ema: null
    amp: O0
    loss_scale.name: auto
    loss_scale.value: 65536.0
    loss_scale.factor: 2.0
    loss_scale.window: 2000
    loss_scale.floor: 1.0
    seed: 0
    deterministic: false
    mode: graph
    resume: false
    save_every: null
    keep: 3
    val_every: null
    log_every: 10
    patience: null
    max_time: null
    max_skips: 30
    ranks: 1
    workers: 1
    threads: null
    fast_kernels: true
    profile: false
    device_target: CPU
    device_id: null
    data_url: null
    train_url: null
    sigma: 25.0
    blind: false
    max_sigma: 55.0
    channels: 1
    patch: 40
    stride: 40
    tile: null
    net.name: dncnn
    net.depth: 12
    net.width: 32
    net.batch_norm: true
    net.first_bias: false
    steps: 4000
    batch_size: 8
    lr: 0.004
    schedule.name: cosine
    schedule.warmup: 0.02
    schedule.warmup_from: 0.0
    schedule.milestones: [0.6, 0.85]
    schedule.gamma: 0.1
    schedule.power: 2.0
    schedule.floor: 0.0
  demo: {net.depth: 6, steps: 400}
  presets:
    quick: {}
    paper:
      preset: paper
      epochs: 95
      seed: 1
      keep: 5
      stride: 10
      net.depth: 17
      net.width: 64
      steps: null
      batch_size: 128
      lr: 0.001
      schedule.name: multistep
      schedule.warmup: 0.0
      schedule.milestones: [0.3157894736842105, 0.631578947368421, 0.9473684210526315]
      schedule.gamma: 0.2
    paper_blind:
      preset: paper_blind
      epochs: 95
      seed: 1
      keep: 5
      blind: true
      patch: 50
      stride: 10
      net.depth: 20
      net.width: 64
      steps: null
      batch_size: 128
      lr: 0.001
      schedule.name: multistep
      schedule.warmup: 0.0
      schedule.milestones: [0.3157894736842105, 0.631578947368421, 0.9473684210526315]
      schedule.gamma: 0.2
editing:
  flags:
    data: null
    val_data: null
    train_split: null
    val_split: null
    skip_bad: false
    out: null
    weights: null
    input: null
    format: mindir
    preset: quick
    epochs: null
    batch_size: 16
    accumulate: 1
    optimizer.name: adam
    optimizer.momentum: 0.9
    optimizer.beta1: 0.9
    optimizer.beta2: 0.999
    optimizer.eps: 1.0e-08
    optimizer.weight_decay: 0.0
    optimizer.decay_all: false
    optimizer.frozen: []
    optimizer.rates: {}
    optimizer.thaw: {}
    clip_norm: null
    ema: null
    amp: O0
    loss_scale.name: auto
    loss_scale.value: 65536.0
    loss_scale.factor: 2.0
    loss_scale.window: 2000
    loss_scale.floor: 1.0
    seed: 0
    deterministic: false
    mode: graph
    resume: false
    save_every: null
    keep: 3
    val_every: null
    log_every: 10
    patience: null
    max_time: null
    max_skips: 30
    ranks: 1
    workers: 1
    threads: null
    fast_kernels: true
    profile: false
    device_target: CPU
    device_id: null
    data_url: null
    train_url: null
    steps: 3000
    lr: 0.004
    schedule.name: cosine
    schedule.warmup: 0.03
    schedule.warmup_from: 0.0
    schedule.milestones: [0.6, 0.85]
    schedule.gamma: 0.1
    schedule.power: 2.0
    schedule.floor: 0.0
    job: sr
    scale: null
    channels: null
    net.name: fsrcnn
    net.width: null
    net.depth: null
    net.levels: null
    net.flow_width: null
    net.residual: true
    loss.name: mse
    loss.l1: null
    loss.mse: null
    loss.charbonnier: null
    loss.psnr: null
    loss.perceptual: null
    loss.adversarial: 0.001
    loss.stages: 2
    backbone.depth: 18
    backbone.width: 64
    backbone.pretrained: imagenet
    backbone.frozen_norm: false
    backbone.frozen_stages: 0
    adversarial: false
    discriminator.width: 32
    discriminator.lr: 0.0001
    flow_weights: null
    patch: 24
    frames: 5
    stills: false
    input_dir: null
    target_dir: null
    blur: 1.6
    masks: null
    hole_share: 0.15
    hole_width: 8
    holes: null
    score_on: null
    border: null
    tile: null
    tile_frames: 12
  demo: {steps: 1000}
  presets:
    quick: {}
    rrdb: {preset: rrdb, batch_size: 8, steps: 1000, lr: 0.003, net.name: rrdb, net.width: 16, net.depth: 1, loss.name: l1,
      patch: 16}
    nafnet: {preset: nafnet, batch_size: 4, optimizer.beta2: 0.9, steps: 800, lr: 0.005, job: restore, net.name: nafnet, net.width: 16,
      net.depth: 1, net.levels: 2, loss.name: psnr, patch: 40}
    inpaint: {preset: inpaint, batch_size: 4, optimizer.beta2: 0.9, steps: 800, lr: 0.005, job: inpaint, net.name: nafnet,
      net.width: 16, net.depth: 1, net.levels: 2, loss.name: l1, patch: 40}
    basicvsr: {preset: basicvsr, batch_size: 2, steps: 800, lr: 0.002, job: video, net.name: basicvsr, net.width: 16, net.depth: 2,
      net.levels: 2, net.flow_width: 8, loss.name: charbonnier, patch: 16, frames: 4}
    paper: {preset: paper, epochs: 100, steps: null, lr: 0.001, schedule.name: constant, schedule.warmup: 0.0, net.residual: false,
      patch: 11}
    rrdb_paper: {preset: rrdb_paper, epochs: 220, batch_size: 128, optimizer.beta2: 0.99, steps: null, lr: 0.00022, schedule.warmup: 0.0,
      schedule.floor: 0.045, net.name: rrdb, net.residual: false, loss.name: l1, patch: 40}
    nafnet_paper: {preset: nafnet_paper, optimizer.beta2: 0.9, val_every: 10000, steps: 1050000, lr: 0.001, schedule.warmup: 0.0,
      schedule.floor: 0.001, job: restore, net.name: nafnet, net.residual: false, loss.name: psnr, patch: 256}
    basicvsr_paper: {preset: basicvsr_paper, batch_size: 8, optimizer.beta2: 0.99, val_every: 10000, steps: 300000, lr: 0.0002,
      schedule.warmup: 0.0, schedule.floor: 0.0005, job: video, net.name: basicvsr, net.residual: false, loss.name: charbonnier,
      patch: 64, frames: 14}
pose:
  flags:
    data: null
    val_data: null
    train_split: null
    val_split: null
    skip_bad: false
    out: null
    weights: null
    input: null
    format: mindir
    preset: quick
    epochs: null
    batch_size: 16
    accumulate: 1
    optimizer.name: adam
    optimizer.momentum: 0.9
    optimizer.beta1: 0.9
    optimizer.beta2: 0.999
    optimizer.eps: 1.0e-08
    optimizer.weight_decay: 0.0
    optimizer.decay_all: false
    optimizer.frozen: []
    optimizer.rates: {}
    optimizer.thaw: {}
    clip_norm: null
    ema: null
    amp: O0
    loss_scale.name: auto
    loss_scale.value: 65536.0
    loss_scale.factor: 2.0
    loss_scale.window: 2000
    loss_scale.floor: 1.0
    seed: 0
    deterministic: false
    mode: graph
    resume: false
    save_every: null
    keep: 3
    val_every: null
    log_every: 10
    patience: null
    max_time: null
    max_skips: 30
    ranks: 1
    workers: 1
    threads: null
    fast_kernels: true
    profile: false
    device_target: CPU
    device_id: null
    data_url: null
    train_url: null
    steps: 750
    lr: 0.0015
    schedule.name: cosine
    schedule.warmup: 0.05
    schedule.warmup_from: 0.0
    schedule.milestones: [0.6, 0.85]
    schedule.gamma: 0.1
    schedule.power: 2.0
    schedule.floor: 0.0
    net.name: poseresnet
    net.width: null
    net.stages: 4
    net.stem_width: 64
    net.modules: [1, 4, 3]
    net.blocks: 4
    net.separable: false
    backbone.depth: 18
    backbone.width: 64
    backbone.pretrained: imagenet
    backbone.frozen_norm: false
    backbone.frozen_stages: 0
    augment.half_body: 0.0
    augment.scale: 0.15
    augment.rotation: 20.0
    augment.rotation_chance: 0.6
    augment.flip: true
    input_size: [128, 128]
    padding: 1.25
    sigma: 1.5
    flip_test: true
    flip_pairs: null
    oks_sigmas: null
    upper_joints: null
    boxes: null
    box_threshold: 0.0
    joint_threshold: 0.2
    nms_threshold: 0.9
  demo:
    steps: 200
    lr: 0.004
    net.width: 32
    net.stages: 3
    backbone.width: 16
    backbone.pretrained: none
    input_size: [64, 64]
    sigma: 1.0
  presets:
    quick: {}
    paper:
      preset: paper
      epochs: 210
      batch_size: 32
      steps: null
      lr: 0.001
      schedule.name: multistep
      schedule.warmup: 0.0
      schedule.milestones: [0.8095238095238095, 0.9523809523809523]
      net.name: omnipose
      augment.half_body: 0.3
      augment.scale: 0.35
      augment.rotation: 45.0
      input_size: [256, 192]
      sigma: 3.0
    simple_baseline:
      preset: simple_baseline
      epochs: 140
      batch_size: 32
      steps: null
      lr: 0.001
      schedule.name: multistep
      schedule.warmup: 0.0
      schedule.milestones: [0.6428571428571429, 0.8571428571428571]
      net.width: 256
      backbone.depth: 50
      augment.scale: 0.3
      augment.rotation: 40.0
      input_size: [256, 192]
      sigma: 2.0
face:
  flags:
    data: null
    val_data: null
    train_split: null
    val_split: null
    skip_bad: false
    out: null
    weights: null
    input: null
    format: mindir
    preset: quick
    epochs: null
    accumulate: 1
    clip_norm: null
    ema: null
    amp: O0
    loss_scale.name: auto
    loss_scale.value: 65536.0
    loss_scale.factor: 2.0
    loss_scale.window: 2000
    loss_scale.floor: 1.0
    seed: 0
    deterministic: false
    mode: graph
    resume: false
    save_every: null
    keep: 3
    val_every: null
    log_every: 10
    patience: null
    max_time: null
    max_skips: 30
    ranks: 1
    workers: 1
    threads: null
    fast_kernels: true
    profile: false
    device_target: CPU
    device_id: null
    data_url: null
    train_url: null
    steps: 1200
    batch_size: 64
    lr: 0.01
    optimizer.name: adamw
    optimizer.momentum: 0.9
    optimizer.beta1: 0.9
    optimizer.beta2: 0.999
    optimizer.eps: 1.0e-08
    optimizer.weight_decay: 0.2
    optimizer.decay_all: false
    optimizer.frozen: []
    optimizer.rates: {}
    optimizer.thaw: {}
    schedule.name: cosine
    schedule.warmup: 0.1
    schedule.warmup_from: 0.0
    schedule.milestones: [0.6, 0.85]
    schedule.gamma: 0.1
    schedule.power: 2.0
    schedule.floor: 0.0
    net.name: ir9
    net.width: 16
    net.embedding: null
    net.se: null
    net.pre_bn: null
    net.prelu: null
    net.dropout: 0.2
    margin.name: cosface
    margin.a: null
    margin.m: null
    margin.b: null
    margin.scale: 16.0
    augment.mirror: true
    augment.shift: 0.04
    augment.zoom: 0.06
    augment.rotation: 6.0
    augment.light: 0.2
    augment.erase: 0.2
    stage: base
    beta_rate: 1.0
    input_size: [40, 40]
    model_parallel: false
    sample_rate: 1.0
    per_identity: null
    flip_test: true
    gallery: null
    threshold: null
  demo:
    val_every: 80
    steps: 160
    augment.shift: 0.0
    augment.zoom: 0.0
    augment.rotation: 0.0
    augment.light: 0.0
    augment.erase: 0.0
    input_size: [32, 32]
  presets:
    quick: {}
    paper:
      preset: paper
      epochs: 20
      amp: O2
      save_every: 1000
      steps: null
      batch_size: 192
      lr: 0.4
      optimizer.name: sgd
      optimizer.weight_decay: 0.0002
      schedule.name: multistep
      schedule.milestones: [0.4, 0.7, 0.9]
      net.name: r100
      net.width: 64
      net.dropout: 0.6
      margin.name: combined
      margin.scale: 64.0
      augment.shift: 0.0
      augment.zoom: 0.0
      augment.rotation: 0.0
      augment.light: 0.0
      augment.erase: 0.0
      beta_rate: 0.1
      input_size: [112, 112]
      per_identity: 2
    arcface:
      preset: arcface
      epochs: 25
      clip_norm: 5.0
      amp: O2
      steps: null
      batch_size: 128
      lr: 0.2
      optimizer.name: sgd
      optimizer.weight_decay: 0.0005
      optimizer.decay_all: true
      schedule.name: polynomial
      schedule.warmup: 0.08
      net.name: ir50
      net.width: 64
      net.dropout: 0.0
      margin.name: arcface
      margin.scale: 64.0
      augment.shift: 0.0
      augment.zoom: 0.0
      augment.rotation: 0.0
      augment.light: 0.0
      augment.erase: 0.0
      input_size: [112, 112]
detection:
  flags:
    data: null
    val_data: null
    train_split: null
    val_split: null
    skip_bad: false
    out: null
    weights: null
    input: null
    format: mindir
    preset: quick
    epochs: null
    accumulate: 1
    ema: null
    amp: O0
    loss_scale.name: auto
    loss_scale.value: 65536.0
    loss_scale.factor: 2.0
    loss_scale.window: 2000
    loss_scale.floor: 1.0
    seed: 0
    deterministic: false
    mode: graph
    resume: false
    save_every: null
    keep: 3
    val_every: null
    log_every: 10
    patience: null
    max_time: null
    max_skips: 30
    ranks: 1
    workers: 1
    threads: null
    fast_kernels: true
    profile: false
    device_target: CPU
    device_id: null
    data_url: null
    train_url: null
    steps: 800
    batch_size: 2
    lr: 0.0005
    optimizer.name: adamw
    optimizer.momentum: 0.9
    optimizer.beta1: 0.9
    optimizer.beta2: 0.999
    optimizer.eps: 1.0e-08
    optimizer.weight_decay: 0.01
    optimizer.decay_all: false
    optimizer.frozen: []
    optimizer.rates: {}
    optimizer.thaw: {}
    schedule.name: cosine
    schedule.warmup: 0.07
    schedule.warmup_from: 0.0
    schedule.milestones: [0.6, 0.85]
    schedule.gamma: 0.1
    schedule.power: 2.0
    schedule.floor: 0.0
    clip_norm: 10.0
    backbone.depth: 18
    backbone.width: 64
    backbone.pretrained: imagenet
    backbone.frozen_norm: true
    backbone.frozen_stages: 2
    net.pyramid: 64
    net.head: 256
    net.anchor_scale: 4.0
    net.anchor_ratios: [0.5, 1.0, 2.0]
    net.bins: 7
    net.bin_samples: 1
    net.candidates: 600
    net.proposals: 300
    targets.anchors: 256
    targets.rescue: 0.0
    targets.inside_only: false
    targets.proposals: 400
    targets.rois: 128
    targets.positive_rois: 0.4
    targets.beta: 0.1
    augment.flip: 0.5
    augment.flip_vertical: 0.0
    augment.shrink: 0.3
    augment.max_shrink: 1.3
    image_size: 320
    aspect: null
    classes: null
    mindrecord_dir: null
    two_view: false
    two_view_weight: 0.1
    min_score: 0.05
    draw_score: 0.5
    nms_iou: 0.5
    max_detections: 100
  demo: {steps: 400, batch_size: 8, lr: 0.002, backbone.width: 16, backbone.pretrained: none, backbone.frozen_norm: false, backbone.frozen_stages: 0,
    net.pyramid: 32, net.head: 128, net.candidates: 100, net.proposals: 50, targets.anchors: 64, targets.proposals: 64, targets.rois: 32,
    image_size: 96}
  presets:
    quick: {}
    paper: {preset: paper, epochs: 20, loss_scale.name: static, loss_scale.value: 256.0, steps: null, lr: 0.005, optimizer.name: sgd,
      optimizer.momentum: 0.91, optimizer.weight_decay: 1.0e-05, optimizer.decay_all: true, schedule.warmup: 500.0, schedule.warmup_from: 0.0625,
      clip_norm: null, backbone.depth: 50, net.pyramid: 256, net.head: 1024, net.anchor_scale: 8.0, net.bin_samples: 2, net.candidates: 1000,
      net.proposals: 1000, targets.rescue: 0.3, targets.inside_only: true, targets.proposals: 2000, targets.rois: 512, targets.positive_rois: 0.25,
      targets.beta: 1.0, augment.shrink: 0.5, augment.max_shrink: 4.0, image_size: 1280, aspect: 1.6666666666666667}
