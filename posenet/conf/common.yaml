# Hydra's settings for every command. The commands create their output directories, so Hydra writes no logs.
hydra:
  run:
    dir: .
  output_subdir: null
  job_logging:
    root: {level: WARNING}
  sweep:
    dir: ${coalesce:${oc.select:out,null},runs/sweep/${now:%Y%m%d-%H%M%S}}
    subdir: ${job_directory:${hydra_override_dirname:}}
  job:
    config:
      override_dirname:
        exclude_keys: [out, device, workers, plugins, data.root, data.train.annotations, data.train.images,
                       data.val.annotations, data.val.images]
  help:
    footer: ""
