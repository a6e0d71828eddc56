# FedMD on letters, where each client never sees two of the six.
config: fedmd_letters_unseen
methods: [FedMD]
figures: [private/test_accuracy, collaborate/test_accuracy, control/test_accuracy, pooled/test_accuracy]
