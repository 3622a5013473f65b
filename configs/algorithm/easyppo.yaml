# EasyPPO: all three fixes. These are also the defaults.
actor: {filter_truncated: true}
critic: {filter_truncated: false, noise_normalize: true, mini_batches: 4}
