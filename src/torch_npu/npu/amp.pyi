from softnpu._backend.npu.amp import *
