from softnpu._backend.npu.graphs import *
