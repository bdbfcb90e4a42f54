from softnpu._backend.npu.memory import *
