"""Packaging. `scripts/` and `configs/` install inside `wsuic_tf`, claiming no top-level name."""

from pathlib import Path

from setuptools import find_packages, setup

LITERT_PLATFORMS = (
    "sys_platform == 'linux' and (platform_machine == 'x86_64' or platform_machine == 'aarch64')"
    " or sys_platform == 'darwin' and platform_machine == 'arm64'"
    " or sys_platform == 'win32' and platform_machine == 'AMD64'"
)

setup(
    name="wsuic-tf",
    version="0.2.0",
    description="Train image captioners without captioned images, and ship them to TF Serving.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.14,<3.15",  # TensorFlow has no build for 3.15.
    packages=[
        *find_packages(include=["wsuic_tf*", "cprc_tf*"]),
        "wsuic_tf.scripts",
        "wsuic_tf.configs",
    ],
    package_dir={"wsuic_tf.scripts": "scripts", "wsuic_tf.configs": "configs"},
    package_data={
        "": ["*.yaml", "*.html", "*.css", "*.txt", "py.typed", "serving/*"],
        "wsuic_tf": ["builtin_model/*"],
    },
    install_requires=[
        "absl-py>=2.5",
        # Without a wheel, only running a .tflite file and `export --precision=int8` are lost.
        f"ai-edge-litert>=2.5 ; {LITERT_PLATFORMS}",
        "filelock>=4.7",
        "google-crc32c>=1.9",
        "huggingface_hub>=2.9",
        "ijson>=3.6",
        "imagehash>=5.0",
        "jinja2>=3.1",
        "keras>=3.16",
        "ml_dtypes>=0.7",
        # TensorFlow 2.22 fails at import beside NumPy 2.6, although its metadata allows it.
        "numpy>=2.5,<2.6",
        "openpyxl>=3.1.5",
        "pi-heif>=1.4",
        "pillow>=13.1",
        "platformdirs>=4.16",
        "pluralizer>=2",
        "protobuf>=7.37",
        "py3langid>=0.4",
        "pyarrow>=27",
        "pycocoevalcap>=1.2",
        "pycocotools>=2.0.11",
        "pydantic>=2.14",
        "pyyaml>=6.0",
        "regex>=2027.1",
        "safetensors>=0.8",
        "scikit-learn>=1.10",
        "scipy>=1.18",
        "sentencepiece>=0.2.3",
        "simplemma>=2",
        "tensorboard>=2.22",
        "tensorflow==2.22.*",
        "tensorflow-serving-api>=2.21",
        "threadpoolctl>=3.8",
        "tqdm>=4.70",
        "urllib3>=2.8",
    ],
    extras_require={
        "gpu": ["tensorflow[and-cuda]==2.22.*"],
        # What tf-models-official imports. It pins TensorFlow 2.20, which has no build for Python
        # 3.14, so it cannot be listed: install it with `pip install --no-deps`.
        "augmentation": [
            "gin-config>=0.5",
            "matplotlib>=3.11",
            "opencv-python-headless>=5.1",
            "tensorflow-datasets>=4.9",
            "tf-keras==2.22.*",
        ],
        "dev": [
            "build",
            "griffelib",
            "hypothesis",
            "import-linter",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "types-PyYAML",
        ],
    },
    entry_points={
        "console_scripts": [
            "wsuic=wsuic_tf.scripts.main:run_wsuic",
            "cprc=wsuic_tf.scripts.main:run_cprc",
        ]
    },
)
