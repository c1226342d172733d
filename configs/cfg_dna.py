"""Predict measured activities from DNA sequences of a set length."""

from default_config import basic_cfg

cfg = basic_cfg

cfg.dataset = "ds_dna"
cfg.model = "mdl_dna"
cfg.post_process_pipeline = "pp_dna"
cfg.metric = "spearman"

cfg.sample_data = "sample_dna"  # stands in until you set sequences or train_df
cfg.target_cols = ["activity"]

# prepare_dna reads these, and writes train_df, test_df and their HDF5 chunks.
cfg.prepare = "prepare_dna"
cfg.sequences = None  # a FASTA file, or a table with a sequence column
cfg.annotations = None  # a table with more columns for those ids, such as a FASTA file's targets
cfg.test_sequences = None
cfg.seq_len = 164  # longer sequences are cut, and shorter ones padded, at both ends
cfg.chunk_size = 10_000
cfg.fold_by = "chromosome"  # or "chunk", or "table" to keep its fold column
cfg.n_folds = 5

cfg.epochs = 8
cfg.batch_size = 64
cfg.lr = 1e-2
cfg.min_lr = 1e-5
cfg.warmup = 1
cfg.schedule = "cosine"
cfg.weight_decay = 0.1

cfg.reverse_complement = True  # train on either strand, and predict the mean of both
cfg.kernel_sizes = [[3, 5, 7], [1, 3, 5]]  # a block each, with a branch for each size
cfg.branch_channels = 16
cfg.pool_size = 4  # between blocks
cfg.separate_heads = False
cfg.head_size = 64
cfg.dropout = 0.1
cfg.kmer_size = 6  # a linear path on k-mer counts, which steadies a small data set; 0 is off
cfg.kmer_l2 = 0.3
cfg.huber_delta = 2.0  # in standard deviations; larger errors count linearly
cfg.gradient_penalty = 0.0
