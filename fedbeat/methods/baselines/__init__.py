"""The methods that FedBeat, FedMD, JointTransition and Auto are compared with."""
