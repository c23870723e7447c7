//! The sizes of an input that is not text.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each is there only for a model that has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Media {
    /// The width of an image, in pixels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_size: Option<u64>,
    /// With none, the image is square.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_height: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub audio_seconds: Option<f64>,
}

impl Media {
    /// The width and the height, as `832×480`.
    pub fn pixels(&self) -> Option<String> {
        self.image_size.map(|width| format!("{width}×{}", self.image_height.unwrap_or(width)))
    }

    /// A phrase for each size.
    pub fn phrases(&self) -> impl Iterator<Item = String> + use<> {
        let images = self.pixels().map(|pixels| format!("{pixels} images"));
        let frames = self.frames.map(|frames| format!("{frames} frames"));
        let audio = self.audio_seconds.map(|seconds| format!("{seconds} s of audio"));
        [images, frames, audio].into_iter().flatten()
    }
}
