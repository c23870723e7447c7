//! The live view: a panel for each card.

use std::{collections::VecDeque, io, time::Duration};

use ratatui::{
    DefaultTerminal, Frame,
    crossterm::event::{self, Event, KeyCode, KeyModifiers},
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    text::Line,
    widgets::{Block, BorderType, LineGauge, Padding, Paragraph, Row, Sparkline, Table},
};
use vramscope_monitor::Card;
use vramscope_render::text::plain;
use vramscope_report::Bytes;

/// More samples than any terminal has columns.
const HISTORY: usize = 1024;

#[derive(Default)]
struct Panel {
    card: Card,
    history: VecDeque<u64>,
    peak: Bytes,
}

pub struct Screen {
    terminal: DefaultTerminal,
    panels: Vec<Panel>,
    interval: Duration,
}

impl Screen {
    pub fn open(interval: Duration) -> io::Result<Self> {
        Ok(Self { terminal: ratatui::try_init()?, panels: Vec::new(), interval })
    }

    pub fn show(&mut self, cards: Vec<Card>) -> io::Result<()> {
        self.panels.resize_with(cards.len(), Panel::default);
        for (panel, card) in self.panels.iter_mut().zip(cards) {
            if panel.history.len() == HISTORY {
                panel.history.pop_front();
            }
            panel.history.push_back(card.used.0);
            (panel.peak, panel.card) = (panel.peak.max(card.used), card);
        }
        self.draw()
    }

    /// Waits for a key.
    pub fn wants_to_quit(&mut self, patience: Duration) -> io::Result<bool> {
        match event::poll(patience)?.then(event::read).transpose()? {
            Some(Event::Key(key)) => Ok(matches!(
                (key.code, key.modifiers),
                (KeyCode::Char('q') | KeyCode::Esc, _) | (KeyCode::Char('c'), KeyModifiers::CONTROL)
            )),
            Some(Event::Resize(..)) => self.draw().map(|()| false),
            _ => Ok(false),
        }
    }

    fn draw(&mut self) -> io::Result<()> {
        let hint = format!(" One column is {} s. Press q to quit.", self.interval.as_secs_f64());
        self.terminal.draw(|frame| {
            let [body, foot] =
                Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
            let areas = Layout::vertical(self.panels.iter().map(|_| Constraint::Max(16))).split(body);
            self.panels.iter().zip(areas.iter()).for_each(|(panel, area)| panel.draw(frame, *area));
            frame.render_widget(Line::from(hint).dim(), foot);
        })?;
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = ratatui::try_restore();
    }
}

impl Panel {
    fn draw(&self, frame: &mut Frame, area: Rect) {
        let Card { index, name, used, total, utilization, processes, .. } = &self.card;
        let share = used.share_of(*total).min(1.0);
        let colour = match share {
            ..0.75 => Color::Green,
            ..0.92 => Color::Yellow,
            _ => Color::Red,
        };
        let gauge = |label| {
            let gauge =
                LineGauge::default().ratio(share).label(label).filled_symbol("█").unfilled_symbol("░");
            gauge.filled_style(colour).unfilled_style(Style::new().dim())
        };
        let (title, label) = (format!(" GPU {index}: {} ", plain(name)), format!("{used:>10} of {total}"));
        // On a machine with many cards, each gets a line.
        if area.height < 3 {
            return frame.render_widget(gauge(format!("{title}{label}")), area);
        }

        let busy = utilization.map(|busy| format!(", {busy}% busy")).unwrap_or_default();
        let block = (Block::bordered().border_type(BorderType::Rounded).padding(Padding::horizontal(1)))
            .title(title.bold())
            .title(Line::from(format!(" peak {}{busy} ", self.peak)).right_aligned());
        let rows = processes.as_ref().map_or(1, |processes| processes.len().max(1)) as u16;
        let parts = [Constraint::Length(1), Constraint::Fill(1), Constraint::Max(rows)];
        let [top, middle, bottom] = Layout::vertical(parts).areas(block.inner(area));
        frame.render_widget(block, area);
        frame.render_widget(gauge(label), top);

        let recent = self.history.iter().skip(self.history.len().saturating_sub(middle.width.into()));
        frame.render_widget(Sparkline::default().data(recent).max(total.0).style(Color::Cyan), middle);

        match processes.as_deref() {
            None => frame.render_widget(Paragraph::new("The driver does not list processes.").dim(), bottom),
            Some([]) => frame.render_widget(Paragraph::new("No processes.").dim(), bottom),
            Some(processes) => {
                let rows = processes.iter().map(|process| {
                    let used = process.used.map_or("unknown".into(), |used| format!("{used:>10}"));
                    let command = process.command.as_deref().map_or("(in another container)".into(), plain);
                    Row::new([used, format!("{:>7}", process.pid), command])
                });
                let widths = [Constraint::Length(11), Constraint::Length(8), Constraint::Fill(1)];
                frame.render_widget(Table::new(rows, widths), bottom);
            }
        }
    }
}
