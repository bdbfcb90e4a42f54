from softnpu._backend.npu.streams import *
