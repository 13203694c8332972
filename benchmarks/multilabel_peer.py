"""The image peer's default CNN with sigmoid outputs, scored at a threshold of 0.5.

It trains until the time is up, and prints the test score of its best validation epoch as JSON.
"""

import argparse
import json
import time

START_TIME = time.monotonic()


def main():
    import keras
    import numpy as np
    from sklearn.metrics import fbeta_score
    from sklearn.model_selection import train_test_split

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help=".npz with x_train, x_test, and multi-hot y_train, y_test")
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    keras.utils.set_random_seed(args.seed)
    with np.load(args.data) as data:
        x, x_test = (
            data[key].reshape(*data[key].shape[:3], -1).astype("float32") / 255
            for key in ("x_train", "x_test")
        )
        y, y_test = data["y_train"].astype("float32"), data["y_test"]
    x, x_val, y, y_val = train_test_split(x, y, test_size=0.2, random_state=args.seed)
    model = keras.Sequential([keras.Input(x.shape[1:])])
    for width in (32, 64):
        model.add(keras.layers.Conv2D(width, 3, activation="relu"))
        model.add(keras.layers.MaxPooling2D())
    model.add(keras.layers.Flatten())
    model.add(keras.layers.Dropout(0.5))
    model.add(keras.layers.Dense(y.shape[1], activation="sigmoid"))
    metric = keras.metrics.FBetaScore("macro", 2.0, threshold=0.5, name="fbeta")
    model.compile(keras.optimizers.Adam(1e-3), "binary_crossentropy", metrics=[metric])
    best = {"score": -1.0}

    def keep_best(epoch, logs):
        model.stop_training = time.monotonic() - START_TIME > args.seconds
        if logs["val_fbeta"] > best["score"] and (epoch == 0 or not model.stop_training):
            best.update(score=logs["val_fbeta"], weights=model.get_weights())

    callback = keras.callbacks.LambdaCallback(on_epoch_end=keep_best)
    model.fit(x, y, 128, 1000, verbose=0, callbacks=[callback], validation_data=(x_val, y_val))
    seconds = round(time.monotonic() - START_TIME, 1)
    model.set_weights(best["weights"])
    y_pred = model.predict(x_test, 512, verbose=0) >= 0.5
    score = fbeta_score(y_test, y_pred, beta=2, average="macro", zero_division=0)
    print(json.dumps({"seconds": seconds, "test": round(score, 4)}))


if __name__ == "__main__":
    main()
