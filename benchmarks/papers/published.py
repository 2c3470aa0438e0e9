"""The figures that the two papers print, in percent. Nothing here was measured by us."""

# Picot et al. 2023, Tables 1, 2 and 9: the mean AUROC and FPR at 95% TPR for L1, L2, L∞, no norm and all.
_PERFECT = ((100.0, 0.0),) * 5
BY_NORM = {
    "cifar10": {
        ("aware", "hamper"): _PERFECT,
        ("aware", "lid"): ((57.9, 87.7), (66.7, 77.3), (94.2, 21.2), (91.7, 36.6), (79.7, 48.6)),
        ("aware", "kd-bu"): ((71.0, 68.3), (70.5, 62.2), (93.1, 20.3), (81.4, 76.2), (82.8, 41.6)),
        ("aware", "mahalanobis"): ((91.7, 39.6), (86.0, 50.5), (98.3, 8.3), (81.5, 50.5), (93.4, 26.3)),
        ("blind", "hamper"): ((94.7, 22.8), (92.3, 30.2), (98.7, 6.3), (80.3, 57.1), (95.8, 17.0)),
        ("blind", "nss"): ((66.7, 80.1), (68.0, 72.8), (92.3, 15.5), (93.8, 20.2), (81.2, 42.3)),
        ("blind", "jtla"): ((61.1, 86.0), (67.7, 74.7), (62.5, 83.8), (85.0, 52.6), (64.2, 83.8)),
    },
    "cifar100": {
        ("aware", "hamper"): _PERFECT,
        ("aware", "lid"): ((77.6, 47.4), (66.5, 65.5), (66.9, 79.1), (98.4, 4.2), (77.4, 49.0)),
        ("aware", "kd-bu"): ((69.5, 71.2), (56.2, 87.6), (67.1, 80.3), (76.1, 61.3), (64.9, 80.1)),
        ("aware", "mahalanobis"): ((86.7, 55.7), (78.6, 73.5), (71.4, 71.8), (93.0, 32.9), (76.7, 68.3)),
        ("blind", "hamper"): ((99.9, 0.2), (99.9, 0.3), (99.9, 0.3), (100.0, 0.0), (99.9, 0.3)),
        ("blind", "nss"): ((69.7, 78.2), (62.5, 90.2), (69.1, 82.0), (92.9, 24.7), (68.1, 81.9)),
        ("blind", "jtla"): ((54.9, 89.1), (58.4, 86.6), (54.8, 89.2), (60.2, 76.5), (55.9, 88.1)),
    },
}

# Table 10: AUROC and FPR at 95% TPR for CW with κ = 30, and for targeted CW.
HARDER_CW = {
    ("aware", "hamper"): _PERFECT[:2],
    ("aware", "lid"): ((54.0, 92.6), (37.3, 98.2)),
    ("aware", "kd-bu"): ((50.1, 94.8), (52.6, 93.4)),
    ("blind", "hamper"): ((96.9, 15.0), (97.8, 12.6)),
    ("blind", "nss"): ((62.0, 88.6), (46.9, 95.1)),
}

# Table 4: seconds to train and to test, on a V100.
SECONDS = {
    ("aware", "hamper"): (120, 120),
    ("aware", "lid"): (240, 2100),
    ("aware", "kd-bu"): (30, 120),
    ("blind", "hamper"): (120, 120),
    ("blind", "nss"): (30, 55),
}

# AttackDist, Table 4: the success of Brendel-Bethge, CW, DeepFool, PGD, BIM and FGSM.
SUCCESS = {"mnist": (100.0, 100.0, 99.7, 98.3, 95.3, 77.3), "cifar10": (97.8, 98.1, 90.8, 94.3, 96.7, 81.1)}

# Tables 1, 2, 5 and 6: AUROC on each attack and on the mix; then the mix's TNR at 99% and 90% TPR, AUPR and
# accuracy. A baseline's row is its "Ave" column, and a counter-attack's row is AttackDist's. The L∞ tables
# repeat the L2 heads, which are read here as PGD, BIM and FGSM, the order of the text and of Table 4.
ATTACKDIST = {
    ("cifar10", "L2"): {
        "softmax": (95, 94, 93, 94, 0, 2, 55, 75),
        "mc-dropout": (97, 96, 94, 96, 0, 1, 55, 75),
        "kd": (72, 70, 69, 70, 0, 2, 63, 75),
        "mahalanobis": (51, 51, 52, 51, 4, 16, 75, 76),
        "brendel-bethge": (99, 98, 95, 97, 54, 93, 99, 93),
        "cw": (99, 98, 96, 98, 51, 94, 99, 94),
        "deepfool": (99, 98, 96, 98, 58, 94, 99, 94),
    },
    ("cifar10", "L∞"): {
        "softmax": (57, 67, 69, 52, 1, 10, 76, 75),
        "mc-dropout": (58, 65, 68, 52, 1, 9, 76, 75),
        "kd": (54, 59, 55, 56, 0, 7, 71, 75),
        "mahalanobis": (50, 50, 51, 50, 1, 10, 75, 75),
        "pgd": (54, 62, 70, 51, 6, 16, 75, 76),
        "bim": (55, 62, 70, 51, 4, 17, 75, 76),
        "fgsm": (54, 61, 70, 52, 19, 20, 75, 73),
    },
    ("mnist", "L2"): {
        "softmax": (100, 100, 100, 100, 0, 0, 54, 75),
        "mc-dropout": (96, 96, 96, 96, 0, 0, 55, 75),
        "kd": (98, 98, 98, 98, 0, 0, 54, 75),
        "mahalanobis": (69, 70, 68, 69, 19, 43, 82, 80),
        "brendel-bethge": (100, 100, 100, 100, 100, 100, 100, 99),
        "cw": (100, 100, 100, 100, 100, 100, 100, 100),
        "deepfool": (100, 100, 100, 100, 100, 100, 100, 100),
    },
    ("mnist", "L∞"): {
        "softmax": (58, 59, 88, 57, 0, 0, 74, 75),
        "mc-dropout": (55, 56, 83, 57, 0, 2, 72, 75),
        "kd": (64, 64, 92, 73, 0, 1, 62, 75),
        "mahalanobis": (57, 57, 51, 54, 2, 18, 74, 75),
        "pgd": (82, 78, 91, 84, 1, 62, 92, 85),
        "bim": (81, 77, 91, 83, 5, 63, 92, 84),
        "fgsm": (71, 71, 90, 77, 23, 23, 90, 78),
    },
}
