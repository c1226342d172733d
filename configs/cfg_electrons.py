"""Where electrons entered a pixel detector, to a fraction of a pixel."""

from default_config import basic_cfg

cfg = basic_cfg

cfg.dataset = "ds_electrons"
cfg.model = "mdl_electrons"
cfg.post_process_pipeline = "pp_electrons"
cfg.metric = "detection_electrons"
cfg.metric_mode = "max"
cfg.sample_data = "sample_electrons"

# Electrons come from the simulator...
cfg.simulate = False
cfg.beam_kev = 100.0
cfg.sensor_um = 18.0
cfg.diffusion_um = 3.0

# ...or from recorded events. Then also set prepare = "prepare_electrons", and train_df, val_df and test_df to write to.
cfg.pixel_table = None
cfg.held_out_share = 0.1
cfg.id_col = "event"

# Frames
cfg.pixel_um = 10.0
cfg.frame_size = 256
cfg.electrons = [100, 200]
cfg.noise_kev = 0.2
cfg.n_sigma = 4.0
cfg.max_pixels = 4000

# Model
cfg.window = 7
cfg.width = 96
cfg.depth = 3
cfg.position_weight = 4.0
cfg.match_distance_cost = 0.1  # more makes the network mark both ends of a trail: less error, less precision

# Training
cfg.max_steps = 10_000
cfg.batch_size = 2
cfg.optimizer = "AdamW"
cfg.lr = 3e-3
cfg.weight_decay = 0.01
cfg.schedule = "cosine"
cfg.warmup_ratio = 0.05
cfg.clip_grad = 1.0
cfg.log_steps = 20

# Evaluation
cfg.eval_steps = 2500
cfg.batch_size_val = 8
cfg.val_frames = 200
cfg.test_frames = 1000
cfg.test = True
cfg.score_test = True
cfg.distances_um = [5, 10, 20, 50]
cfg.min_confidence = 0.5
cfg.centroid = {"floor": 1.2, "link": 1.0, "split": 3.5, "power": 0.6}  # from benchmarks/tune_centroid_electrons.py
cfg.centroid_min_kev = 2.0
cfg.predict_keys = ["test_frames", "distances_um", "min_confidence", "centroid", "centroid_min_kev"]
