"""An image classifier: CIFAR, MNIST, folders of images or the bundled digits."""
