class K:
    one_hot = 2
    both = False
    stat_bins = 64
    noise = 1.0
    lr = 0.06
    depth = 6
    l2 = 3.0
    mf = 0.4
    sub = 1.0
    bags = 4
    policy = "depthwise"
    min_leaf = 1
    bins = 255
    patience = 50
    rounds = 2000
