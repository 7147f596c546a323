"""One module per annotation format: mask images, masks_NAME/ directories, Pascal VOC and COCO JSON."""
