# FedBN beside FedAvg, on photos from four sources. Give a table of images with a column `client`.
data: {source: office_caltech.parquet, image_size: 32, client_test_share: 0.3}
network: SmallCNN
method: FedAvg
trainer: {evaluate_every: 100}
methods:
  FedAvg:
  FedBN: {trainer.personal: batch_norm}
figures: [client_accuracy, median_client_accuracy]
