name: timm
model: resnet18.a1_in1k  # one of timm.list_models(), with or without the tag of its weights
pretrained: false        # download those weights as a new run starts
