// The board's side of the hwnoise protocol, which docs/reference/board.md describes. It needs no Arduino header:
// a port to other hardware defines the constants and functions of `Pins`, and does not change this file.
#pragma once

#include <stdint.h>
#include <string.h>

template <class Pins>
class Protocol {
 public:
  // Call this with every byte that arrives.
  void receive(uint8_t byte) {
    const uint32_t now = Pins::microseconds();
    // Discard an incomplete frame after a timeout, so that it does not consume the next one.
    if (byte_count_ > 0 && now - last_byte_ > kFrameTimeout) byte_count_ = 0;
    last_byte_ = now;
    if (byte_count_ == 0 && byte != kStart) return;
    frame_[byte_count_++] = byte;
    if (byte_count_ < kHeader) return;
    const uint16_t length = get_word(4);
    if (length > kMaxPayload) {
      byte_count_ = 0;
    } else if (byte_count_ == kHeader + length + 2) {
      byte_count_ = 0;
      if (get_word(kHeader + length) == compute_checksum(length)) {
        execute_command(length);
        last_frame_ = Pins::microseconds();
      }
    }
  }

  // Call this continually. If no valid frame has arrived within the timeout, it ramps down and switches off.
  void poll_watchdog() {
    if (!on_ || Pins::microseconds() - last_frame_ < protection_[kWatchdogMs] * 1000UL) return;
    const uint16_t zero = protection_[kZeroCode], step = protection_[kRampStep];
    while (level_ != zero) {
      if (level_ > zero) {
        level_ = level_ - zero > step ? level_ - step : zero;
      } else {
        level_ = zero - level_ > step ? level_ + step : zero;
      }
      Pins::drive(true, level_);
      const uint32_t step_start = Pins::microseconds();
      while (Pins::microseconds() - step_start < protection_[kRampWaitMs] * 1000UL) {}
    }
    Pins::drive(on_ = false, level_);
  }

 private:
  static const uint8_t kStart = 0xA5, kHeader = 6;
  static const uint16_t kCapacity = 256, kMaxPayload = 4 + 2 * kCapacity;
  static const uint32_t kFrameTimeout = 50000;
  enum ErrorCode : uint8_t { kUnknown = 1, kOutOfRange = 2, kOutputOff = 3 };
  enum ProtectionField : uint8_t { kMinCode, kMaxCode, kZeroCode, kRampStep, kRampWaitMs, kWatchdogMs, kFieldCount };

  uint8_t frame_[kHeader + kMaxPayload + 2];
  uint16_t byte_count_ = 0, level_ = 0;
  uint16_t protection_[kFieldCount] = {0, Pins::kDacTop, 0, Pins::kDacTop, 0, 10000};
  uint32_t last_byte_ = 0, last_frame_ = 0;
  bool on_ = false;

  uint16_t get_word(uint16_t offset) const { return frame_[offset] | uint16_t(frame_[offset + 1]) << 8; }

  void put_word(uint16_t offset, uint16_t value) {
    frame_[offset] = value & 0xFF;
    frame_[offset + 1] = value >> 8;
  }

  // CRC-16/CCITT-FALSE of everything after the start byte.
  uint16_t compute_checksum(uint16_t length) const {
    uint16_t crc = 0xFFFF;
    for (uint16_t offset = 1; offset < kHeader + length; ++offset) {
      crc ^= uint16_t(frame_[offset]) << 8;
      for (uint8_t bit = 0; bit < 8; ++bit) crc = crc & 0x8000 ? crc << 1 ^ 0x1021 : crc << 1;
    }
    return crc;
  }

  // The reply overwrites the request, and so keeps its sequence number and code.
  void send_reply(uint16_t length) {
    put_word(4, length);
    put_word(kHeader + length, compute_checksum(length));
    Pins::send(frame_, kHeader + length + 2);
  }

  void send_error(ErrorCode reason) {
    frame_[3] = 'E';
    frame_[kHeader] = reason;
    send_reply(1);
  }

  void execute_command(uint16_t length) {
    switch (frame_[3]) {
      case 'I':
        return send_identity();
      case 'S':
        return send_status();
      case 'P':
        return set_protection(length);
      case 'L':
        if (length != 2 || !is_within_limits(get_word(kHeader))) return send_error(kOutOfRange);
        level_ = get_word(kHeader);
        break;
      case 'O':
        if (length != 1 || frame_[kHeader] > 1) return send_error(kOutOfRange);
        on_ = frame_[kHeader];
        break;
      case 'W':
      case 'R':
        return measure(frame_[3] == 'W', length);
      default:
        return send_error(kUnknown);
    }
    Pins::drive(on_, level_);
    send_reply(0);
  }

  bool is_within_limits(uint16_t code) const {
    return protection_[kMinCode] <= code && code <= protection_[kMaxCode];
  }

  void set_protection(uint16_t length) {
    if (length != 2 * kFieldCount) return send_error(kOutOfRange);
    uint16_t fields[kFieldCount];
    for (uint8_t index = 0; index < kFieldCount; ++index) fields[index] = get_word(kHeader + 2 * index);
    const bool is_ordered = fields[kMinCode] <= fields[kZeroCode] && fields[kZeroCode] <= fields[kMaxCode];
    if (!is_ordered || fields[kMaxCode] > Pins::kDacTop) return send_error(kOutOfRange);
    if (fields[kRampStep] == 0 || fields[kWatchdogMs] == 0) return send_error(kOutOfRange);
    memcpy(protection_, fields, sizeof fields);
    for (uint8_t index = 0; index < kFieldCount; ++index) put_word(kHeader + 2 * index, protection_[index]);
    send_reply(length);
  }

  void send_identity() {
    char* text = reinterpret_cast<char*>(frame_ + kHeader);
    strcat(strcat(strcpy(text, "hwnoise,board,"), Pins::name()), ",1");
    send_reply(strlen(text));
  }

  void send_status() {
    const uint16_t fields[] = {level_, kCapacity, Pins::kDacTop, Pins::kAdcTop, Pins::kShortestSlot};
    frame_[kHeader] = on_;
    for (uint8_t index = 0; index < 5; ++index) put_word(kHeader + 1 + 2 * index, fields[index]);
    send_reply(11);
  }

  // A sweep sets each level and reads at the end of its slot. A read does not change the level.
  void measure(bool sweep, uint16_t length) {
    const uint16_t levels = kHeader + 4;
    if (length < 6 || length % 2) return send_error(kOutOfRange);
    const uint32_t slot = get_word(kHeader) | uint32_t(get_word(kHeader + 2)) << 16;
    const uint16_t count = sweep ? (length - 4) / 2 : get_word(levels);
    if (slot < Pins::kShortestSlot || count == 0 || count > kCapacity) return send_error(kOutOfRange);
    for (uint16_t index = 0; sweep && index < count; ++index) {
      if (!is_within_limits(get_word(levels + 2 * index))) return send_error(kOutOfRange);
    }
    if (sweep && !on_) return send_error(kOutputOff);
    uint32_t slot_start = Pins::microseconds();
    for (uint16_t index = 0; index < count; ++index, slot_start += slot) {
      if (sweep) Pins::drive(true, level_ = get_word(levels + 2 * index));
      while (Pins::microseconds() - slot_start < slot - Pins::kReadTime) {}
      // The reading is stored four bytes before its level, so no pending level is overwritten.
      put_word(kHeader + 2 * index, Pins::read());
      while (Pins::microseconds() - slot_start < slot) {}
    }
    send_reply(2 * count);
  }
};
