"""One way from any input to batches of images. Start at ``loading``, which runs the four steps.

1. ``finding``: which images the input holds. A path goes to the module for its format: ``numpy_files``,
   ``datasets``, ``folders``, ``parquet``, ``tables`` or ``tiny_imagenet``; a Dataset's rows go to ``rows``.
   Each gives a ``Part``, defined in ``parts``.
2. ``reading``: their pixels, from ``files`` (with ``decoders`` and ``frame_pixels``) or from ``arrays``.
3. ``labels``: their class indices.
4. ``imageset``: batches, read as they are used. What can be read only once waits in a ``spool``.

``duplicates``, ``splits`` and ``corruptions`` work on the result.
"""
