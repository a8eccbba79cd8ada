"""The gradient loop behind FGSM, BIM, PGD and the patch, in training and in scoring."""
