"""From files to batches, as pure functions of the data, the settings and the seed. No torch here.

    listing   the files of a split, cut into units
    lanes     (epoch, lane, state) -> a chunk of records, and the lane's next state
    kinds     a chunk -> rows (the encoder); rows -> a batch (collate)
    plan      which chunks to ask for, which of their rows make each batch, and the cursor

`Loader` and the services differ only in where they run these steps.
"""
