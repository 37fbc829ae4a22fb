"""`gpu-dra doctor`. It only reads. Not even NVML is opened, which may create device nodes."""
