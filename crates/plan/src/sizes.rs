//! The sizes of the inputs to try, and how a search moves one of them.

use itertools::{Itertools, iproduct};
use vramscope_protocol::job::{Axis, Scale};
use vramscope_report::{Media, Report};

/// The size of the input. A model of images alone has no length.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub batch: u64,
    pub length: Option<u64>,
}

/// An image's width, and its height unless it is square.
pub type Pixels = (u64, Option<u64>);

/// The sizes that the user gave. An empty list leaves the choice to us.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    pub batches: Vec<u64>,
    pub lengths: Vec<u64>,
    pub images: Vec<Pixels>,
    pub frames: Vec<u64>,
    pub audio_seconds: Vec<f64>,
}

impl Sizes {
    pub fn without_repeats(self) -> Self {
        Self {
            batches: self.batches.into_iter().unique().collect(),
            lengths: self.lengths.into_iter().unique().collect(),
            images: self.images.into_iter().unique().collect(),
            frames: self.frames.into_iter().unique().collect(),
            audio_seconds: self.audio_seconds.into_iter().unique_by(|seconds| seconds.to_bits()).collect(),
        }
    }

    /// How many values were given along `axis`.
    pub fn given(&self, axis: Axis) -> usize {
        match axis {
            Axis::Batch => self.batches.len(),
            Axis::Length => self.lengths.len(),
            Axis::Size => self.images.len(),
            Axis::Frames => self.frames.len(),
            Axis::AudioSeconds => self.audio_seconds.len(),
        }
    }

    /// Keeps only the first value along `axis`.
    pub(crate) fn narrow(&mut self, axis: Axis) {
        match axis {
            Axis::Batch => self.batches.truncate(1),
            Axis::Length => self.lengths.truncate(1),
            Axis::Size => self.images.truncate(1),
            Axis::Frames => self.frames.truncate(1),
            Axis::AudioSeconds => self.audio_seconds.truncate(1),
        }
    }

    /// Every combination of the sizes that are not of text. There is at least one.
    pub fn media(&self) -> Vec<Media> {
        fn or_none<T: Copy>(values: &[T]) -> impl Iterator<Item = Option<T>> + Clone {
            values.iter().copied().map(Some).chain(values.is_empty().then_some(None))
        }
        let all = iproduct!(or_none(&self.audio_seconds), or_none(&self.frames), or_none(&self.images));
        all.map(|(audio_seconds, frames, image)| {
            let (image_size, height) = image.unzip();
            Media { image_size, image_height: height.flatten(), frames, audio_seconds }
        })
        .collect()
    }
}

/// `media` with no size along `axis`.
pub fn without(media: Media, axis: Axis) -> Media {
    match axis {
        Axis::Batch | Axis::Length => media,
        Axis::Size => Media { image_size: None, image_height: None, ..media },
        Axis::Frames => Media { frames: None, ..media },
        Axis::AudioSeconds => Media { audio_seconds: None, ..media },
    }
}

/// The size along `axis`, as a whole number.
pub fn along(axis: Axis, shape: Shape, media: Media) -> Option<u64> {
    match axis {
        Axis::Batch => Some(shape.batch),
        Axis::Length => shape.length,
        Axis::Size => media.image_size,
        Axis::Frames => media.frames,
        Axis::AudioSeconds => media.audio_seconds.map(|seconds| seconds.ceil() as u64),
    }
}

/// Sets the size along a scale's axis. An image keeps its proportions.
pub fn resize(scale: Scale, value: u64, shape: &mut Shape, media: &mut Media) {
    match scale.axis {
        Axis::Batch => shape.batch = value,
        Axis::Length => shape.length = Some(value),
        Axis::Size => {
            let width = media.image_size.replace(value).unwrap_or(value);
            media.image_height =
                media.image_height.map(|height| scale.value(scale.position(height * value / width)));
        }
        Axis::Frames => media.frames = Some(value),
        Axis::AudioSeconds => media.audio_seconds = Some(value as f64),
    }
}

/// Puts the answer of a lone search at the top of the report.
pub fn note_answer(axis: Axis, report: &mut Report) {
    match (&report.maxima[..], axis) {
        ([only], Axis::Batch) => report.max_batch = only.answer(),
        ([only], Axis::Length) => report.max_length = only.answer(),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_combination_of_sizes_comes_once() {
        let sizes = Sizes { images: vec![(832, Some(480))], frames: vec![17, 49, 17], ..Sizes::default() };
        let names =
            sizes.without_repeats().media().into_iter().map(|each| each.phrases().collect::<Vec<_>>());
        assert_eq!(Vec::from_iter(names), [["832×480 images", "17 frames"], ["832×480 images", "49 frames"]]);
    }

    #[test]
    fn a_wider_image_keeps_its_proportions_on_the_scale() {
        let scale = Scale { axis: Axis::Size, least: 16, step: 16, most: None };
        let mut media = Media { image_size: Some(832), image_height: Some(480), ..Media::default() };
        resize(scale, 1280, &mut Shape { batch: 1, length: None }, &mut media);
        assert_eq!(media.pixels().unwrap(), "1280×736");
    }
}
