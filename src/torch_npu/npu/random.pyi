from softnpu._backend.npu.random import *
