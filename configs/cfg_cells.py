"""Label single cells on several tasks at once, from their genes in order of expression."""

from default_config import basic_cfg

cfg = basic_cfg

cfg.dataset = "ds_cells"
cfg.model = "mdl_cells"
cfg.post_process_pipeline = "pp_cells"
cfg.metric = "accuracy"
cfg.extra_metrics = ["f1"]

cfg.sample_data = "sample_cells"  # stands in until you set h5ad or train_df
cfg.target_cols = ["cell_type"]  # the tasks: columns of obs

# prepare_cells writes train_df and test_df from the obs of these files.
cfg.prepare = "prepare_cells"
cfg.h5ad = None
cfg.test_h5ad = None

cfg.epochs = 25
cfg.batch_size = 32
cfg.lr = 3e-3  # a pretrained backbone wants about 5e-5
cfg.warmup_ratio = 0.1
cfg.weight_decay = 0.1

cfg.layer = "X"  # or "raw", or the name of a layer
cfg.gene_col = None  # the column of var that names the genes, if not its index
cfg.normalize = True  # divide counts by each gene's median; False for values that are scaled already
cfg.gene_medians = None  # a dictionary file; if unset they come from h5ad
cfg.max_length = 128
cfg.gene_dropout = 0.3  # in training, leave out this share of a cell's genes

cfg.backbone = None  # a pretrained BERT folder, in place of a new small BERT
cfg.token_dictionary = None  # that folder's genes and their tokens
cfg.bert = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
cfg.freeze_layers = 0
cfg.pooling = "mean"  # or "attention"
cfg.dropout = 0.1
cfg.classes = None  # those of the training table if unset; for several targets, a list by target
cfg.task_weights = None  # one for each of target_cols
cfg.label_smoothing = 0.1
