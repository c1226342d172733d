from types import SimpleNamespace

cfg = SimpleNamespace(**{})

# stages
cfg.train = True
cfg.val = True
cfg.test = True
cfg.train_val = False
cfg.do_test = True
cfg.do_seg = False
cfg.debug = False

# tables
cfg.data_dir = "input/"
cfg.data_folder = None
cfg.val_data_folder = None
cfg.test_data_folder = ""
cfg.train_df = None
cfg.val_df = False
cfg.test_df = None
cfg.sample_submission = ""
cfg.pseudo_df = None
cfg.id_col = ""
cfg.label_cols = []
cfg.fold = 0
cfg.val_fold = -1
cfg.data_sample = -1

# dataset
cfg.dataset = "base_ds"
cfg.suffix = ".png"
cfg.img_size = (224, 224)
cfg.normalization = None
cfg.train_aug = None
cfg.val_aug = None
cfg.tta = []
cfg.mixup = 0
cfg.mix_beta = 1.0
cfg.cutmix = False
cfg.batch_size = 32
cfg.batch_size_val = None
cfg.batch_size_test = 0
cfg.use_custom_batch_sampler = False
cfg.random_sampler_frac = 0
cfg.reload_train_loader = False
cfg.drop_last = True
cfg.cache_n_img = 0

# model
cfg.model = "base_mdl"
cfg.backbone = "resnet18"
cfg.pretrained = False
cfg.pretrained_weights = None
cfg.pretrained_weights_strict = True
cfg.pop_weights = []
cfg.rename_weights = False
cfg.in_channels = 3
cfg.pool = "avg"
cfg.gem_p_trainable = False
cfg.dropout = 0.0
cfg.drop_path_rate = None
cfg.stride = None
cfg.gradient_checkpointing = False
cfg.compile_model = False
cfg.loss = "bce"
cfg.class_weights = None
cfg.label_smoothing = 0

# routine
cfg.epochs = 10
cfg.max_steps = -1
cfg.seed = -1
cfg.lr = 1e-4
cfg.min_lr = 0
cfg.schedule = "cosine"
cfg.num_cycles = 0.5
cfg.epochs_step = None
cfg.warmup = 0
cfg.optimizer = "Adam"
cfg.weight_decay = 0
cfg.sgd_momentum = 0.9
cfg.sgd_nesterov = True
cfg.clip_grad = 0
cfg.clip_mode = "norm"
cfg.grad_accumulation = 1.0
cfg.resume_training = False
cfg.resume_from = ""
cfg.early_stopping = False
cfg.awp = False
cfg.adv_lr = None
cfg.adv_eps = None
cfg.adv_start_epoch = None

# evaluation
cfg.post_process_pipeline = "pp_dummy"
cfg.metric = "default_metric"
cfg.calc_metric = True
cfg.calc_metric_epochs = 1
cfg.simple_eval = False
cfg.eval_ddp = True
cfg.eval_epochs = 1
cfg.eval_steps = 0
cfg.eval_train_epochs = 0
cfg.create_submission = False
cfg.save_val_data = True
cfg.save_pp_csv = True

# resources
cfg.gpu = 0
cfg.device = "cuda"
cfg.local_rank = 0
cfg.world_size = 1
cfg.distributed = False
cfg.dp = False
cfg.apex_ddp = False
cfg.syncbn = False
cfg.find_unused_parameters = False
cfg.mixed_precision = True
cfg.num_workers = 0
cfg.pin_memory = False

# saving and logging
cfg.save_checkpoint = True
cfg.save_only_last_ckpt = False
cfg.save_weights_only = False
cfg.save_first_batch = False
cfg.save_first_batch_preds = False
cfg.neptune_project = None
cfg.neptune_connection_mode = "async"
cfg.neptune_api_token = ""
cfg.tags = None
cfg.track_grad_norm = False
cfg.grad_norm_type = None
cfg.track_weight_norm = False
cfg.norm_eps = 1e-4
cfg.disable_tqdm = False
cfg.s3_bucket_name = ""
cfg.s3_access_key = ""
cfg.s3_secret_key = ""

basic_cfg = cfg
